"""What reports and drawings show beyond a fit's units. It is computed here, since viz runs no model."""
