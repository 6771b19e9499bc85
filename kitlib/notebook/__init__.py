"""What the notebooks do between the library's calls: finding data, records, runs and a recipe."""
