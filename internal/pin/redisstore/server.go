package redisstore

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/valkey-io/valkey-go"
)

// Server says how to reach a store.
type Server struct {
	// URL may hold a password.
	URL string `json:"-"`
	// These name PEM files.
	CA, Certificate, Key string
}

// errURL never repeats any part of the URL, which may hold a password.
var errURL = errors.New("the URL is not of the form redis://[user:password@]host[:port][/database], " +
	"redis+sentinel://[user:password@]host:port,.../primary[/database][?sentinel_username=user&sentinel_password=password], " +
	"redis+cluster://[user:password@]host:port,... or unix://path; " +
	"write rediss for TLS, and percent-encode any / ? # & or % in a password")

var urlParts = regexp.MustCompile(`^(?i:(?:redis|valkey)(s?)(\+sentinel|\+cluster)?|(unix))://([^/?#]*@)?([^/?#]*)([^?#]*)(\?[^#]*)?$`)

// options reads no file.
func (s Server) options() (o valkey.ClientOption, err error) {
	parts := urlParts.FindStringSubmatch(s.URL)
	if parts == nil {
		return o, errURL
	}
	secure, kind, hosts := parts[1] != "", strings.ToLower(parts[2]+parts[3]), parts[5]
	// net/url takes only one host.
	u, err := url.Parse("redis://" + parts[4] + "host" + parts[6])
	if err != nil {
		return o, errURL
	}
	if password, given := u.User.Password(); given {
		o.Username, o.Password = u.User.Username(), password
	} else {
		o.Password = u.User.Username()
	}
	o.Sentinel.Username, o.Sentinel.Password = o.Username, o.Password
	if parts[7] != "" {
		o.Sentinel.Username, o.Sentinel.Password, err = sentinelLogin(parts[7][1:])
		if err != nil || kind != "+sentinel" {
			return o, errURL
		}
	}
	if secure {
		o.TLSConfig = &tls.Config{MinVersion: tls.VersionTLS12}
	} else if s.CA+s.Certificate != "" {
		return o, errors.New("tls_ca and tls_client need a URL with TLS; begin it with rediss")
	}

	database, port := strings.TrimPrefix(u.Path, "/"), "6379"
	o.ForceSingleClient = kind == "" || kind == "unix"
	switch kind {
	case "unix":
		o.InitAddress = []string{hosts + u.Path}
		o.DialCtxFn = func(ctx context.Context, path string, d *net.Dialer, _ *tls.Config) (net.Conn, error) {
			return d.DialContext(ctx, "unix", path)
		}
		if o.InitAddress[0] == "" {
			return o, errURL
		}
		return o, nil
	case "+sentinel":
		port = "26379"
		o.Sentinel.MasterSet, database, _ = strings.Cut(database, "/")
		if o.Sentinel.MasterSet == "" {
			return o, errors.New("the URL does not name the primary; end it with the name that the Sentinels monitor, as in /mymaster")
		}
	}
	number, err := strconv.ParseUint(cmp.Or(database, "0"), 10, 31)
	o.SelectDB = int(number)
	if err != nil || kind == "+cluster" && number != 0 || kind == "" && strings.Contains(hosts, ",") {
		return o, errURL
	}
	for host := range strings.SplitSeq(hosts, ",") {
		u, err := url.Parse("redis://" + host)
		if err != nil || u.Hostname() == "" {
			return o, errURL
		}
		o.InitAddress = append(o.InitAddress, net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port)))
	}
	return o, nil
}

// sentinelLogin reads a URL's query. Unlike url.ParseQuery it leaves a "+" as it is, as in the URL's other password.
func sentinelLogin(query string) (user, password string, err error) {
	for parameter := range strings.SplitSeq(query, "&") {
		name, escaped, _ := strings.Cut(parameter, "=")
		value, err := url.PathUnescape(escaped)
		switch {
		case err == nil && name == "sentinel_username" && user == "":
			user = value
		case err == nil && name == "sentinel_password" && password == "":
			password = value
		default:
			return "", "", errURL
		}
	}
	if password == "" {
		return "", "", errURL
	}
	return user, password, nil
}

// CheckURL is as much of Check as needs no file.
func (s Server) CheckURL() error {
	_, err := s.options()
	return err
}

// Check refuses what could not work with any server.
func (s Server) Check() error {
	_, err := s.optionsWithFiles()
	return err
}

func (s Server) optionsWithFiles() (valkey.ClientOption, error) {
	o, err := s.options()
	if err != nil {
		return o, err
	}
	if s.CA != "" {
		text, err := os.ReadFile(s.CA)
		o.TLSConfig.RootCAs = x509.NewCertPool()
		if err != nil || !o.TLSConfig.RootCAs.AppendCertsFromPEM(text) {
			return o, fmt.Errorf("tls_ca: %w; name a file of PEM certificates", cmp.Or(err, errors.New(s.CA+" has no certificate")))
		}
	}
	if s.Certificate+s.Key != "" {
		pair, err := tls.LoadX509KeyPair(s.Certificate, s.Key)
		if err != nil {
			return o, fmt.Errorf("tls_client: %w; name the PEM files of a certificate and of its key", err)
		}
		o.TLSConfig.Certificates = []tls.Certificate{pair}
	}
	return o, nil
}

// connect reads the files each time, so that a renewed certificate needs no reload.
func (s Server) connect() (valkey.Client, error) {
	o, err := s.optionsWithFiles()
	if err != nil {
		return nil, err
	}
	// All calls share one connection, and none waits for another's answer.
	o.AlwaysPipelining, o.PipelineMultiplex = true, -1
	o.DisableCache, o.DisableRetry, o.ClientSetInfo = true, true, valkey.DisableClientSetInfo
	o.ReadBufferEachConn, o.WriteBufferEachConn = 32<<10, 32<<10
	o.ConnWriteTimeout = 4 * CallLimit
	o.Dialer.Timeout, o.ClusterOption.MaxMovedRedirections = CallLimit, 3
	o.Sentinel.Dialer, o.Sentinel.TLSConfig = o.Dialer, o.TLSConfig
	client, err := newClient(o)
	if err != nil && o.Sentinel.MasterSet != "" && strings.Contains(err.Error(), "WRONGPASS") {
		// Sentinels often know no users, where their servers do.
		o.Sentinel.Username, o.Sentinel.Password = "", ""
		if client, anonymous := newClient(o); anonymous == nil {
			return client, nil
		}
	}
	return client, err
}

func newClient(o valkey.ClientOption) (valkey.Client, error) {
	client, err := valkey.NewClient(o)
	if err != nil && client != nil {
		client.Close()
	}
	return client, err
}

var fixes = []struct {
	sign *regexp.Regexp
	fix  string
}{
	{regexp.MustCompile(`MOVED|not allowed in cluster mode`), "the server is part of a Cluster; write redis+cluster://host:port,host:port"},
	{regexp.MustCompile(`cluster support disabled`), "the server is no Cluster; write redis://host:port"},
	{regexp.MustCompile(`(?i)unknown command .(evalsha|select)`), "the server seems to be a Sentinel; write redis+sentinel://host:port,host:port/primary"},
	{regexp.MustCompile(`(?i)unknown command .sentinel`), "the server is no Sentinel; give the Sentinels' addresses, or write redis://host:port"},
	{regexp.MustCompile(`(?i)no such master|valkey nil message`), "the Sentinels know no primary of that name; correct the end of the URL"},
	{regexp.MustCompile(`READONLY|read only replica`), "the server is a replica; unless a failover is under way, name the primary, or write redis+sentinel://"},
	{regexp.MustCompile(`TRYAGAIN`), "the ring's slot is being moved, and is served again once that is done"},
	{regexp.MustCompile(`WRONGPASS|NOAUTH`), "correct the user and password in the URL; Sentinels with their own get them from ?sentinel_username=user&sentinel_password=password"},
	{regexp.MustCompile(`(?i)NOPERM.*(sentinel|subscribe|channel)`), "allow the Sentinels' user that command, and their channels"},
	{regexp.MustCompile(`NOPERM|ACL failure|user executing the script`), "allow the user that command, and the keys ~consistent_ring:*"},
	{regexp.MustCompile(`unknown authority`), "name the server's authority with tls_ca"},
	{regexp.MustCompile(`certificate required|bad certificate`), "give a certificate that the server trusts with tls_client"},
	{regexp.MustCompile(`deadline exceeded|timeout|reset by peer|EOF|not look like a TLS`), "check that the server runs, and that the URL begins with rediss only if it speaks TLS"},
}

// explain adds the likely fix to an error, and keeps the password out of it.
func (s Server) explain(err error) error {
	if err == nil {
		return nil
	}
	text := err.Error()
	for _, known := range fixes {
		if known.sign.MatchString(text) {
			text += "; " + known.fix
			break
		}
	}
	// A server may quote a command that it does not know.
	o, _ := s.options()
	passwords := []string{o.Password, o.Sentinel.Password}
	// The longer goes first, in case it contains the other.
	slices.SortFunc(passwords, func(a, b string) int { return len(b) - len(a) })
	for _, password := range slices.Compact(passwords) {
		if password != "" {
			text = strings.ReplaceAll(text, password, "[password]")
		}
	}
	return errors.New(text)
}
