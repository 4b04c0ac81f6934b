// Package origin gives errors the Caddyfile line of the option at fault.
//
// A policy is parsed without sight of its upstreams, so some faults show only
// when it is provisioned from JSON. Lines wait for that here, and not in the
// JSON, where a new comment would turn an unchanged config into a changed one.
package origin

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

type subject struct{ option, upstream string }

// Lines has the place of each option in one policy block.
type Lines map[subject]string

// NewLines starts at the policy's own line, which stands for options that are not written.
func NewLines(d *caddyfile.Dispenser) Lines {
	lines := Lines{}
	lines.Add(d, "", "")
	return lines
}

// Add notes the current line and reports whether the option is new.
func (l Lines) Add(d *caddyfile.Dispenser, option, upstream string) bool {
	_, seen := l[subject{option, upstream}]
	l[subject{option, upstream}] = fmt.Sprintf("%s:%d", d.File(), d.Line())
	return !seen
}

func (l Lines) place(err error) string {
	if fault, ok := errors.AsType[*placement.OptionError](err); ok {
		for _, s := range []subject{{fault.Option, fault.Upstream}, {fault.Option, ""}} {
			if place, found := l[s]; found {
				return place
			}
		}
	}
	return l[subject{}]
}

// Locate adds the line to an error.
func (l Lines) Locate(err error) error { return fmt.Errorf("%w, at %s", err, l.place(err)) }

// A process that adapts configs without loading them must not grow.
const maxRemembered = 1024

type block struct {
	digest string
	lines  Lines
}

var parsed struct {
	sync.Mutex
	blocks []block
}

// Remember keeps the lines of a parsed policy.
func Remember(digest string, lines Lines) {
	parsed.Lock()
	defer parsed.Unlock()
	parsed.blocks = append(parsed.blocks[max(len(parsed.blocks)+1-maxRemembered, 0):], block{digest, lines})
}

// Locate adds the line to a provisioning error, if this process parsed the policy.
// Blocks with the same text cannot be told apart, so all are named.
func Locate(digest string, err error) error {
	parsed.Lock()
	defer parsed.Unlock()
	var places []string
	for _, b := range parsed.blocks {
		if b.digest == digest && !slices.Contains(places, b.lines.place(err)) {
			places = append(places, b.lines.place(err))
		}
	}
	if len(places) == 0 {
		return err
	}
	return fmt.Errorf("%w, at %s", err, strings.Join(places, " or "))
}

// Forget drops all lines, once the config that they belong to has started or failed.
func Forget() {
	parsed.Lock()
	defer parsed.Unlock()
	parsed.blocks = nil
}
