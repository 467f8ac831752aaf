"""Works out what a study lacks, and executes the notebooks that supply it."""
