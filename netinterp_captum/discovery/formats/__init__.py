"""What each library writes about an autoencoder, one library a file."""
