"""Optimizers, learning-rate schedules and the fp16 loss scale."""
