"""The networks that turn an image into features, and their pretrained weights."""
