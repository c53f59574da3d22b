"""The checkpoints and callbacks of Trainer, Lightning and Keras."""
