"""Every kind of env, behind one batch env contract."""
