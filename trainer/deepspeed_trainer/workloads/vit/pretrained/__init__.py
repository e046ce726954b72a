"""`vit.model.pretrained`: fine-tuning an image classifier of transformers."""
