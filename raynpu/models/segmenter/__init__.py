"""Encoders and decoders for semantic segmentation."""
