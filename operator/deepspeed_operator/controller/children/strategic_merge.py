"""Merge a pod template into a pod, much like a strategic merge patch."""

from typing import Any

# Lists whose items are matched by a key. The patch's item replaces the base's, because a mix of two
# volume or variable sources is invalid. Only containers are merged.
_MERGE_KEYS = {
    "claims": "name",
    "containers": "name",
    "env": "name",
    "hostAliases": "ip",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
_MERGED_ITEMS = ("containers", "initContainers")
_APPENDED = ("envFrom", "tolerations", "topologySpreadConstraints")
_REPLACED = ("readinessProbe",)  # it may have one handler only


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Return `patch` merged into `base`, changing neither.

    A null removes a field. A list that is not named above is replaced.
    """
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) and field not in _REPLACED else {}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(merged.get(key), value, key)
        return merged
    if isinstance(base, list) and isinstance(patch, list):
        if field in _APPENDED:
            return base + [item for item in patch if item not in base]
        if field in _MERGE_KEYS:
            return _merge_by_key(base, patch, field)
    return patch


def _merge_by_key(base: list[Any], patch: list[Any], field: str) -> list[Any]:
    def key(item: Any) -> str:
        return repr(item.get(_MERGE_KEYS[field]) if isinstance(item, dict) else item)

    indices = {key(item): index for index, item in enumerate(base)}
    merged = list(base)
    for item in patch:
        if (index := indices.pop(key(item), None)) is None:
            merged.append(item)
        else:
            merged[index] = merge(base[index], item) if field in _MERGED_ITEMS else item
    return merged
