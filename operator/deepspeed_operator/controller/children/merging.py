"""Merging a pod template over a pod, much as `kubectl patch` would."""

from typing import Any

# Lists whose items are matched by a key. The later item takes the earlier's place, except that
# containers are merged: half of a volume's or a variable's source would be no source at all.
_KEYS = {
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
    """Neither is changed. A null removes a field; a list that is not named above is replaced."""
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
        if field in _KEYS:
            return _merge_by_key(base, patch, field)
    return patch


def _merge_by_key(base: list[Any], patch: list[Any], field: str) -> list[Any]:
    def key(item: Any) -> str:
        return repr(item.get(_KEYS[field]) if isinstance(item, dict) else item)

    places = {key(item): place for place, item in enumerate(base)}
    merged = list(base)
    for item in patch:
        if (place := places.pop(key(item), None)) is None:
            merged.append(item)
        else:
            merged[place] = merge(base[place], item) if field in _MERGED_ITEMS else item
    return merged
