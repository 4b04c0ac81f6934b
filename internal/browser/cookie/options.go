package cookie

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"regexp"
	"time"
)

// Options is what a config says about the cookie.
type Options struct {
	Name string
	// DefaultName is set if the config gives none. Only such a name gets a suffix where it is taken.
	DefaultName bool
	// The rest overrides what the cookie would take from the app's own.
	Domain string
	// Age is 0 by default. With Session the browser drops the cookie when it closes.
	Age     time.Duration
	Session bool
}

var notInName = regexp.MustCompile(`[^\w.-]`)

// NameFor returns the default name of a ring's cookie.
func NameFor(ring string) string { return "ring_" + notInName.ReplaceAllString(ring, "_") }

// OpaqueNameFor returns a default name that does not show the ring's own.
func OpaqueNameFor(ring, secret string) string {
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write([]byte("name\x00" + ring))
	return NameFor(hex.EncodeToString(mac.Sum(nil)[:4]))
}
