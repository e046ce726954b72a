"""`vlm.pretrained`: fine-tuning a whole image-text model of transformers."""
