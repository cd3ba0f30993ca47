"""What runs in the processes that an adopted test starts, however it starts them."""
