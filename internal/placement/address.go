package placement

import (
	"cmp"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// Canonical gives one spelling to the ways an upstream can be typed in "to".
// It is for matching only: what is hashed is the identity.
func Canonical(address string) string {
	address = strings.TrimSpace(address)
	if strings.Contains(address, "{") {
		return address
	}
	network, defaultPort := "", "80"
	if scheme, rest, found := strings.Cut(address, "://"); found {
		address = strings.TrimSuffix(rest, "/")
		if strings.EqualFold(scheme, "https") {
			defaultPort = "443"
		}
	} else if prefix, rest, found := strings.Cut(address, "/"); found {
		network, address = strings.TrimSuffix(strings.ToLower(prefix), "+h2c")+"/", rest
	}
	if isSocket(network) {
		return network + address
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		host = strings.Trim(address, "[]")
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		host = ip.String()
	}
	host = strings.ToLower(strings.TrimSuffix(host, "."))
	return strings.TrimPrefix(network, "tcp/") + net.JoinHostPort(host, cmp.Or(port, defaultPort))
}

func withoutFamily(address string) string {
	return strings.TrimPrefix(strings.TrimPrefix(address, "tcp4/"), "tcp6/")
}

// Means reports whether a typed address stands for a member's. Both are Canonical.
// Nobody types the "tcp4/" that dial_network puts before the members of an SRV pool.
func Means(typed, member string) bool { return typed == member || typed == withoutFamily(member) }

func isSocket(address string) bool {
	network, _, found := strings.Cut(address, "/")
	return found && (strings.HasPrefix(network, "unix") || strings.HasPrefix(network, "fd"))
}

// Expand is Canonical for an upstream that may have a range of ports.
func Expand(address string) []string {
	address = Canonical(address)
	colon := strings.LastIndexByte(address, ':')
	from, to, _ := strings.Cut(address[colon+1:], "-")
	first, firstErr := strconv.ParseUint(from, 10, 16)
	last, lastErr := strconv.ParseUint(to, 10, 16)
	if firstErr != nil || lastErr != nil || first > last || isSocket(address) {
		return []string{address}
	}
	var addresses []string
	for port := first; port <= last; port++ {
		addresses = append(addresses, address[:colon+1]+strconv.FormatUint(port, 10))
	}
	return addresses
}

// foldHost lower-cases a dial address, unless letter case matters in it.
func foldHost(dial string) string {
	if isSocket(dial) || strings.Contains(dial, "{") {
		return dial
	}
	return strings.ToLower(dial)
}

// Summary lists addresses or names for an error message, the first 20 in full.
func Summary(items []string) string {
	const shown = 20
	if len(items) > shown {
		return strings.Join(items[:shown], ", ") + " and " + strconv.Itoa(len(items)-shown) + " more"
	}
	return cmp.Or(strings.Join(items, ", "), "none")
}
