"""What every task that labels pixels shares: its base class, its config and its scores."""
