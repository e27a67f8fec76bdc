"""What a step costs on given hardware, and so how it is best arranged. Training and the planner both ask here."""
