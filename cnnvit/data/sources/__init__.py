"""Each form that a data set comes in -> its labels, and a call for each image's pixels."""
