"""All that is particular to tasks written the Model Garden way."""
