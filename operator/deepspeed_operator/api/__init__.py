"""The DeepSpeedJob models. The CRD is generated from them."""
