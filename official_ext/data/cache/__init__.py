"""Work that is done once and kept on disk: decoded splits and a frozen backbone's features."""
