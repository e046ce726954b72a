"""The programs behind `dsjob check`, `estimate`, `export` and `predict`."""
