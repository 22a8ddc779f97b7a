"""Our programs beside other proxies, doing the same work in the same run."""
