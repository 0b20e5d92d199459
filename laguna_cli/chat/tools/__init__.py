"""What the model can do in the folder where a chat started."""
