"""`stationkeep run`, which starts a command until its run is finished. Nothing here imports TensorFlow."""
