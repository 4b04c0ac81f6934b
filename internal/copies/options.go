package copies

import (
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/placement"
)

// Methods has the methods whose requests go to several backends.
type Methods struct{ broadcast, replicate []string }

// IsEmpty reports whether there are none.
func (m Methods) IsEmpty() bool { return m.broadcast == nil && m.replicate == nil }

// anyIsBroadcast reports whether some method's requests go to every backend.
func (m Methods) anyIsBroadcast() bool {
	return m.broadcast != nil || slices.Contains(m.replicate, http.MethodDelete)
}

// ParseMethods checks the options broadcast and replicate. keepsKeys is set for a ring with pins.
func ParseMethods(broadcast, replicate []string, keepsKeys bool) (m Methods, err error) {
	if m.broadcast, err = cleanMethods("broadcast", broadcast); err != nil {
		return m, err
	}
	if m.replicate, err = cleanMethods("replicate", replicate); err != nil {
		return m, err
	}
	for _, method := range m.replicate {
		switch {
		case slices.Contains(m.broadcast, method):
			return m, placement.Refuse("replicate", "%s is also in broadcast; keep it in one of them", method)
		case method == http.MethodGet || method == http.MethodHead:
			return m, placement.Refuse("replicate",
				"%s writes nothing, and is asked of the other replicas anyway; list the methods that write, as in \"replicate PUT\"", method)
		case keepsKeys:
			return m, placement.Refuse("replicate", "sends a key to the backends that its hash names, so it cannot go with pins; remove one of them")
		}
	}
	return m, nil
}

var methodName = regexp.MustCompile(`^[A-Z][A-Z_-]*$`)

func cleanMethods(option string, typed []string) (methods []string, err error) {
	for _, text := range typed {
		method := strings.ToUpper(strings.TrimSpace(text))
		if !methodName.MatchString(method) || method == http.MethodConnect {
			return nil, placement.Refuse(option, "%q is no method that can be copied; separate them by spaces, as in \"%s PUT DELETE\"", text, option)
		}
		methods = append(methods, method)
	}
	return slices.Compact(slices.Sorted(slices.Values(methods))), nil
}
