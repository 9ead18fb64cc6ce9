"""Commands that combine or convert runs: `compare`, `ensemble`, `report` and `import`."""
