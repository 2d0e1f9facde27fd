"""From a model and examples to rows of activations. The only place with hooks."""
