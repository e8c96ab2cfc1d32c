"""The model directory: schema, migration and tensor signature."""
