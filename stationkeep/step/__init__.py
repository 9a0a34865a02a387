"""The one guarded loop: it guards each update, and undoes a step that is not finite."""
