"""What runs in a rank: joining the world, a pytest session, and staying clean between tests."""
