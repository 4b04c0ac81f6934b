// Package bubble runs tests in virtual time.
package bubble

import (
	"testing"
	"testing/synctest"
)

// Test is synctest.Test, but safe under the race detector.
func Test(t *testing.T, test func(*testing.T)) {
	t.Helper()
	defer serializeTimers()()
	synctest.Test(t, test) //nolint:forbidigo // This is the one place that may call it.
}
