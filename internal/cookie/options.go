package cookie

import "time"

// Options overrides what the cookie would take from the app's own.
type Options struct {
	Domain string
	// Age is 0 by default. With Session the browser drops the cookie when it closes.
	Age     time.Duration
	Session bool
}
