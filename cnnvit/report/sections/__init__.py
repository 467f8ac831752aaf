"""Each section is a generator: one data set's findings in, sentences, tables and figures out."""
