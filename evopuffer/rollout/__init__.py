"""What is stored while acting, and the quantities derived from it."""
