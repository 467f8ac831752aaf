"""The run folder: the interface between the code that trains and the code that reports."""
