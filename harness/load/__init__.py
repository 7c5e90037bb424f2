"""The Locust user that a locustfile imports. Its import path is part of the released interface."""
