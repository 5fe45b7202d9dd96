"""The kinds of optimizer. Each is a library's, applied to the shards that ZeRO gives a rank."""
