# docker build --target sidecar -t queueproxy-sidecar .
# docker build --target activator -t queueproxy-activator .

# Any glibc image with Python 3.11 or later as `python`, and its venv module. 3.11 starts sooner
# and is smaller than 3.13: see docs/benchmarks.md.
ARG BASE=python:3.11-slim

FROM ${BASE} AS base
# The official image has no bytecode, and a read-only root cannot cache any: each start would
# compile the standard library anew. Unchecked hashes stay valid whatever becomes of file times.
RUN python -m compileall -q -f -j 0 --invalidation-mode unchecked-hash \
    -x '/(tests?|idlelib|lib2to3|site-packages|tkinter|turtledemo)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

FROM base AS tools
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ONLY_BINARY=:all:
WORKDIR /src
COPY requirements requirements
# pip stays in /tools and installs into /opt/queueproxy, which is all that the images take.
RUN python -m venv /tools \
    && /tools/bin/pip install --quiet --requirement requirements/build.txt \
    && python -m venv --without-pip /opt/queueproxy
ENV PATH=/tools/bin:$PATH

FROM tools AS wheel
COPY . .
RUN pip wheel --quiet --no-deps --no-build-isolation --wheel-dir /wheel .

FROM tools AS sidecar-files
ENV PIP_PYTHON=/opt/queueproxy/bin/python PIP_NO_DEPS=1
RUN pip install --quiet --no-compile --requirement requirements/sidecar.txt && pip check
COPY --from=wheel /wheel /wheel
RUN pip install --quiet --no-compile /wheel/*.whl \
    && rm -r /opt/queueproxy/bin/activator /opt/queueproxy/lib/python*/site-packages/activator \
    && python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/queueproxy/lib

FROM tools AS activator-files
ENV PIP_PYTHON=/opt/queueproxy/bin/python PIP_NO_DEPS=1
RUN pip install --quiet --no-compile --requirement requirements/activator.txt
COPY --from=wheel /wheel /wheel
RUN pip install --quiet --no-compile /wheel/*.whl \
    && pip check \
    && python -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/queueproxy/lib

FROM base AS runtime
ENV PATH=/opt/queueproxy/bin:$PATH
# Knative asks for runAsNonRoot without naming a user, which only a number can satisfy.
USER 65532:65532

FROM runtime AS activator
COPY --from=activator-files /opt/queueproxy /opt/queueproxy
ENTRYPOINT ["activator"]
CMD ["kubernetes"]

FROM runtime AS sidecar
COPY --from=sidecar-files /opt/queueproxy /opt/queueproxy
ENTRYPOINT ["queueproxy"]
CMD []
