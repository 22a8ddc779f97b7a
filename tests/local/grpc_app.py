"""A gRPC server whose health endpoint is silent for as long as the file `filling` exists."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2_grpc


class Health(health.HealthServicer):
    def Check(self, request, context):
        with open("journal", "a") as journal:
            journal.write(f"cache {os.getpid()} check:{request.service}\n")
        while Path("filling").exists() and context.is_active():
            time.sleep(0.01)
        request.service = ""
        return super().Check(request, context)


server = grpc.server(ThreadPoolExecutor(8))
health_pb2_grpc.add_HealthServicer_to_server(Health(), server)
server.add_insecure_port(f"127.0.0.1:{os.environ['PORT']}")
server.start()
server.wait_for_termination()
