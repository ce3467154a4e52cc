"""The methods: what each keeps for a layer, and how it learns and solves."""
