"""Sources -> uint8 images and labels; the split; batched augmentation; corruptions."""
