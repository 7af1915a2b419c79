"""What fits, what a step costs, and what traffic needs. Every figure here is modelled."""
