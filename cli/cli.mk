.PHONY: settings-doc

# Rewrites the table in docs/settings.md from the one in the code.
settings-doc:
	TAGLANE_TEST_BLESS=1 $(CARGO) test -p taglane-cli --test info the_manual
