"""Every speed trick. Each computes what the plain code would."""
