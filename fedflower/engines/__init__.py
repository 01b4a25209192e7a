"""Where nodes run. An engine is a context manager that yields a Flower ``Grid``."""
