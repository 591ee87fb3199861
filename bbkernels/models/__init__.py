"""DenseNet and VGG with torchvision's module tree."""
