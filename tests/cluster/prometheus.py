"""A real Prometheus in a test's namespace. It scrapes that namespace and the operator."""

import json
import time
import urllib.parse
from pathlib import Path


class Prometheus:
    def __init__(self, space):
        self._space = space
        manifests = Path(__file__).with_name("prometheus.yaml").read_text()
        space.kubectl("apply", "-f", "-", stdin=manifests.replace("NAMESPACE", space.name))
        space.kubectl("wait", "--for=condition=Ready", "pod/prometheus", "--timeout=180s")
        self._began = time.time()

    def get(self, path, **parameters):
        address = f"/api/v1/namespaces/{self._space.name}/pods/prometheus:9090/proxy/api/v1/{path}"
        query = urllib.parse.urlencode(parameters)
        return json.loads(self._space.kubectl("get", "--raw", f"{address}?{query}"))["data"]

    def now(self, query):
        """Return each series' labels and current value."""
        found = self.get("query", query=query)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def so_far(self, query):
        """Return all values of all series."""
        found = self.get("query_range", query=query, start=self._began, end=time.time(), step=1)
        return [float(value) for series in found["result"] for _, value in series["values"]]
