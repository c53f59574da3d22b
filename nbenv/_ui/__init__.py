"""What the user sees: the panel, the dashboard, the report and the tables."""
