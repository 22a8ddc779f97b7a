from benchmarks import kube_sync


async def test_the_activator_takes_in_every_page_of_the_benchmarks_cluster(monkeypatch):
    monkeypatch.setattr(kube_sync, "_PAGE_SIZE", 10)
    monkeypatch.setattr(kube_sync, "_IDLE_SECONDS", 0.01)
    figures = await kube_sync.measure(kube_sync.Cluster(25))  # Raises if it knows fewer.
    assert 0 < figures.sync_cpu_seconds < figures.cpu_seconds
