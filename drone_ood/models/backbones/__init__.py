"""Backbones turn an image into feature maps, and report their channels and strides."""
