"""The one EM loop, the data that it runs over, initialisation, and the MAP and MMI rules."""
