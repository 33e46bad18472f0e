"""What turns layers and operators into code for one kind of machine."""
