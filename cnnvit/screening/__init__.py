"""The screen: what pretrained models cost here, and how good they are frozen."""
